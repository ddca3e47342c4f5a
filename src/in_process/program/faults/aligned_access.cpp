#include "in_process/program/faults/aligned_access.h"

#include <array>
#include <cstring>

namespace memprobe::guard {

#if defined(__x86_64__)

namespace {

/// What the bytes up to an instruction's ModRM byte say.
struct Opcode {
  const unsigned char* modrm = nullptr;
  std::size_t vector_bytes = 16;
  unsigned base_extension = 0;  ///< 8 for the registers from r8 on
  unsigned index_extension = 0;
  std::size_t short_displacement_unit = 1;
};

unsigned bit_as_extension(unsigned byte, unsigned bit) { return (byte >> bit & 1U) * 8; }

std::optional<Opcode> read_opcode(const unsigned char* at) {
  constexpr unsigned char kVex2 = 0xc5;
  constexpr unsigned char kVex3 = 0xc4;
  constexpr unsigned char kEvex = 0x62;
  while (*at == 0x66 || *at == 0xf2 || *at == 0xf3) ++at;
  const unsigned inverted = ~unsigned{at[1]};
  if (*at == kVex2) return Opcode{at + 3, 16U << (at[1] >> 2U & 1U)};
  if (*at == kVex3)
    return Opcode{at + 4, 16U << (at[2] >> 2U & 1U), bit_as_extension(inverted, 5), bit_as_extension(inverted, 6)};
  if (*at == kEvex) {
    const std::size_t bytes = 16U << (at[3] >> 5U & 3U);
    return Opcode{at + 5, bytes, bit_as_extension(inverted, 5), bit_as_extension(inverted, 6), bytes};
  }
  const unsigned rex = (*at & 0xf0U) == 0x40 ? *at++ : 0;
  if (*at != 0x0f) return std::nullopt;
  return Opcode{at + (at[1] == 0x38 || at[1] == 0x3a ? 3 : 2), 16, bit_as_extension(rex, 0), bit_as_extension(rex, 1)};
}

}  // namespace

std::optional<AlignedAccess> aligned_access_at(const ucontext_t& context) {
  const auto value_of = [&](unsigned number) {
    constexpr std::array kRegisters{REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                    REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    return static_cast<std::uintptr_t>(context.uc_mcontext.gregs[kRegisters[number]]);
  };
  const auto opcode = read_opcode(reinterpret_cast<const unsigned char*>(context.uc_mcontext.gregs[REG_RIP]));
  if (!opcode) return std::nullopt;
  const unsigned char* at = opcode->modrm;
  const unsigned mode = *at >> 6U;
  unsigned base = *at++ & 7U;
  std::uintptr_t address = 0;
  if (base == 4) {  // a byte with scale, index and base follows
    const unsigned index = (*at >> 3U & 7U) + opcode->index_extension;
    if (index != 4) address = value_of(index) << (*at >> 6U);
    base = *at++ & 7U;
  }
  if (mode == 3 || (mode == 0 && base == 5)) return std::nullopt;  // a register, or a global
  address += value_of(base + opcode->base_extension);
  std::int32_t displacement = 0;
  if (mode == 1)
    displacement = static_cast<std::int8_t>(*at) * static_cast<std::int32_t>(opcode->short_displacement_unit);
  if (mode == 2) std::memcpy(&displacement, at, sizeof displacement);
  return AlignedAccess{address + static_cast<std::uintptr_t>(displacement), opcode->vector_bytes};
}

#else

std::optional<AlignedAccess> aligned_access_at(const ucontext_t& /*context*/) { return std::nullopt; }

#endif

}  // namespace memprobe::guard
