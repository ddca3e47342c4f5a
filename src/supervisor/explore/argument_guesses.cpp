#include "supervisor/explore/argument_guesses.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "common/base/names.h"
#include "common/tensor/bind.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"

namespace memprobe {
namespace {

bool is_writable_type(const std::string& type) {
  static const Words types = split(
      "Tensor Storage int float bool Scalar complex str Device ScalarType Generator Layout MemoryFormat QScheme Any",
      ' ');
  return std::count(types.begin(), types.end(), base_type(type)) != 0;
}

class ArgumentGuess {
 public:
  ArgumentGuess(const Parameter& parameter, const Theme& theme, Random& random)
      : parameter_(parameter), name_(lowercase(parameter.name)), theme_(theme), random_(random) {}

  Value whole() {
    const bool optional = parameter_.type.ends_with('?');
    const bool wanted = theme_.fills_in && is_writable_type(parameter_.type) && !random_.one_in(3) &&
                        !named("layout device pin_memory memory_format generator");
    if (parameter_.has_default && !wanted) return {};
    const bool needed = is_writable_type(parameter_.type) && named("output_size");
    return optional && !wanted && !needed ? Value{.kind = Value::Kind::none} : of_type(parameter_.type);
  }

 private:
  [[nodiscard]] bool named(const char* patterns) const { return matches_any(patterns, name_); }

  Value of_type(std::string_view type) {
    if (type.ends_with('?')) type.remove_suffix(1);
    const std::string base = base_type(type);
    if (type.ends_with("[]")) return list_of(type.substr(0, type.size() - 2));
    if (base == "Tensor" || base == "Storage" || base == "Any") return tensor_value(tensor());
    if (base == "int") return integer_value(integer());
    return bind_argument({parameter_.name, base}, literal(base));
  }

  Value list_of(std::string_view item_type) {
    Value list{.kind = Value::Kind::list};
    if (item_type == "int" || item_type == "SymInt") {
      for (const std::int64_t number : integers()) list.items.push_back(integer_value(number));
      return list;
    }
    const int usual = named("*offsets* indices") ? 1 : 2;
    const int length = parameter_.fixed_length > 0 ? parameter_.fixed_length : usual;
    for (int i = 0; i < length; ++i) list.items.push_back(of_type(item_type));
    return list;
  }

  static Shape filled_shape(std::size_t rank, std::int64_t size) {
    Shape shape(rank, size);
    return shape;
  }

  [[nodiscard]] Shape full_shape() const { return filled_shape(theme_.rank, theme_.size); }

  Dtype index_dtype() { return random_.one_in(4) ? Dtype::i32 : Dtype::i64; }

  static TensorSpec indices(Dtype dtype, Shape shape, std::int64_t least, std::int64_t most) {
    TensorSpec spec{dtype, std::move(shape), Layout::contiguous, least == most ? Fill::values : Fill::range};
    spec.values = {Number::of_integer(least), Number::of_integer(most)};
    spec.values.resize(least == most ? 1 : 2);
    return spec;
  }

  /// For a name that suggests indices, offsets, lengths or a mask.
  std::optional<TensorSpec> integer_tensor() {
    const std::int64_t size = theme_.size;
    const auto counting = [&](std::int64_t length) {
      return TensorSpec{index_dtype(), {length}, Layout::contiguous, Fill::ascending};
    };
    if (named("*offset* crow_* ccol_* compressed_* *_ptr cum_* *indptr*"))
      return counting(size + (random_.one_in(4) ? 0 : 1));
    if (named("*perm* sorter")) return counting(size);
    if (named("*length* *_lens batch_sizes bag_size *counts repeats")) return indices(index_dtype(), {size}, 1, 1);
    if (named("*pivots"))
      return indices(Dtype::i32, filled_shape(std::max<std::size_t>(theme_.rank, 2) - 1, size), 1, 1);
    if (named("*index* *indices* *idx* *ids *labels *_map *2bag") || (named("target*") && random_.one_in(2))) {
      const Shape shape = random_.one_in(2) ? Shape{size} : full_shape();
      return indices(index_dtype(), shape, 0, size - 1);
    }
    if (named("*mask* condition") && !random_.one_in(4)) return TensorSpec{Dtype::boolean, full_shape()};
    return named("*zero_point*") ? std::optional(indices(index_dtype(), {size}, 0, 0)) : std::nullopt;
  }

  TensorSpec tensor() {
    if (auto integers = integer_tensor()) return *integers;
    TensorSpec spec{theme_.dtype, full_shape()};
    const bool is_statistic = named("*bias* b_?h *mean *var *std *scale* gamma beta");
    if (named("total_weight")) return {theme_.dtype};
    if (is_statistic || (named("*weight*") && random_.one_in(3))) spec.shape = {theme_.size};
    if (!holds_integers(spec.dtype) && (named("*var *std *scale* p *prob*") || random_.one_in(4))) {
      spec.fill = Fill::range;
      spec.values = {Number::of_real(0.1), Number::of_real(0.9)};
    }
    if (is_statistic && info(spec.dtype).category == Category::quantized) spec.dtype = Dtype::f32;
    if (!is_statistic && layout_fits(theme_.layout, spec.shape.size()) && (named("self") || !random_.one_in(3)))
      spec.layout = theme_.layout;
    if (is_sparse(spec.layout)) spec.nnz = (element_count(spec.shape) + 1) / 2;
    return spec;
  }

  std::int64_t integer() {
    if (named("dim1 axis1 destination")) return 1;
    if (named("dim2 end_dim")) return -1;
    if (named("*dim dim0 *axis* dimension source")) return random_.pick({0, 0, -1, 1});
    if (named("*dtype*")) return random_.pick({0, 6});
    if (named("*group* *stride* *dilation* step* *factor reduction")) return 1;
    if (named("*pad* *offset* start* *min* low *mode* *index* *idx* *zero_point* *type level from")) return 0;
    if (named("*bit_rate* *bits")) return random_.pick({4, 8});
    return random_.one_in(5) ? 1 : theme_.size;
  }

  Shape integers() {
    const std::size_t spatial = std::max<std::size_t>(theme_.rank, 3) - 2;
    const auto repeated = [&](std::size_t usual, std::int64_t value) {
      return Shape(parameter_.fixed_length > 0 ? static_cast<std::size_t>(parameter_.fixed_length) : usual, value);
    };
    if (named("*kernel* *dilation*") || (named("*stride*") && parameter_.fixed_length > 0)) return repeated(spatial, 1);
    if (named("*stride*")) return repeated(random_.one_in(2) ? spatial : theme_.rank, 1);
    if (named("*pad*")) return repeated(named("pad") ? 2 : spatial, random_.one_in(3) ? 1 : 0);
    if (named("output_size")) return repeated(spatial, theme_.size);
    if (named("normalized_shape split_size* bias_sizes max_lengths")) return repeated(1, theme_.size);
    if (named("*size* *shape*")) return repeated(theme_.rank, theme_.size);
    if (!named("*dim* *axes* *perm* source destination *_layout expand?"))
      return repeated(random_.one_in(2) ? static_cast<std::size_t>(theme_.size) : 1, 1);
    Shape dimensions = repeated(random_.one_in(2) ? theme_.rank : 1, 0);
    std::iota(dimensions.begin(), dimensions.end(), 0);
    return dimensions;
  }

  std::string literal(const std::string& type) {
    if (type == "bool") return named("output_mask grad_input_mask") || random_.one_in(3) ? "true" : "false";
    if (type == "float")
      return named("*eps*") ? "1e-5" : (named("*dropout* *min* from") ? "0" : random_.pick({"0.5", "1"}));
    if (type == "Scalar" || type == "complex") return named("*min* start lower") ? "0" : random_.pick({"1", "2"});
    if (type == "ScalarType") return name_of(theme_.dtype);
    if (type == "Device") return "cpu";
    if (type != "str") return "0";  // a generator's seed, or an enumeration's first name
    if (named("equation")) return "...,...";
    const Words* known = known_strings(parameter_.name);
    return known != nullptr ? "'" + random_.pick(*known) + "'" : "''";
  }

  const Parameter& parameter_;
  std::string name_;
  const Theme& theme_;
  Random& random_;
};

}  // namespace

Theme any_theme(Random& random) {
  using enum Dtype;
  return {.rank = random.pick<std::size_t>({0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5}),
          .size = random.pick<std::int64_t>({1, 1, 2, 2, 2, 3, 4}),
          .dtype = random.one_in(4) ? random.pick({i64, i64, i32, u8, i8, boolean, c64, f64, f16, bf16, qu8}) : f32,
          .fills_in = random.one_in(3)};
}

bool can_be_guessed(const Parameter& parameter) {
  return parameter.has_default || parameter.type.ends_with('?') || is_writable_type(parameter.type);
}

Value guessed_argument(const Parameter& parameter, const Theme& theme, Random& random) {
  return ArgumentGuess(parameter, theme, random).whole();
}

const Words* known_strings(const std::string& argument) {
  static const std::map<std::string, Words> known{
      {"driver", {"gels", "gelsy", "gelsd", "gelss"}},
      {"reduce", {"sum", "prod", "mean", "amax", "amin", "add", "multiply", "max", "min"}},
      {"mode", {"constant", "reflect", "replicate", "circular", "reduced", "complete", "r"}},
      {"side", {"left", "right"}},
      {"UPLO", {"L", "U"}},
      {"norm", {"forward", "backward", "ortho"}},
      {"rounding_mode", {"floor", "trunc"}},
      {"approximate", {"none", "tanh"}},
      {"interpolation", {"linear", "lower", "higher", "midpoint", "nearest"}},
      {"padding", {"same", "valid"}},
  };
  const auto found = known.find(argument);
  return found == known.end() ? nullptr : &found->second;
}

}  // namespace memprobe
