#include "supervisor/program/both_sides.h"

#include "common/base/errors.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

class BothSides final : public Task {
 public:
  BothSides(const ProgramRequest& request, Symbolizer& symbolizer, News news)
      : request_(request),
        symbolizer_(symbolizer),
        news_(std::move(news)),
        run_(start_program(on_one_side(request, Side::end), symbolizer, news_)) {}

  [[nodiscard]] Wakeup wakeup() const override { return run_->wakeup(); }

  std::optional<std::vector<Observation>> advance() override {
    const auto seen = run_->advance();
    if (!seen) return std::nullopt;
    if (first_.program) return std::vector{with_second(seen->front())};
    first_ = seen->front();
    run_.reset();
    first_.why_no_second_run = start_second();
    return run_ ? std::nullopt : std::optional(std::vector{first_});
  }

 private:
  [[nodiscard]] Observation with_second(const Observation& second) const {
    Observation both = first_;
    both.second_run = second.program;
    return both;
  }

  /// Returns why it did not.
  std::string start_second() {
    const ProgramReport& first = first_.program.value();
    if (first.signal_from_outside != 0 || (!first.timed_out && ended_from_outside(first.wait_status)))
      return "the first was interrupted";
    try {
      run_ = start_program(on_one_side(request_, Side::start), symbolizer_,
                           [this](const Observation& so_far) { news_(with_second(so_far)); });
    } catch (const CannotCheck& error) {
      return error.what();
    }
    return "";
  }

  ProgramRequest request_;
  Symbolizer& symbolizer_;
  News news_;
  std::unique_ptr<Task> run_;
  Observation first_;
};

}  // namespace

std::unique_ptr<Task> start_both_sides(const ProgramRequest& request, Symbolizer& symbolizer, News news) {
  return std::make_unique<BothSides>(request, symbolizer, std::move(news));
}

}  // namespace memprobe
