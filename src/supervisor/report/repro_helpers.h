#pragma once

// The fixed parts of the scripts that `--repro` writes.

namespace memprobe {

inline constexpr const char* kLeakLoop = R"(def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")


for call in range(1, 10001):
    try:
        run()
    except RuntimeError as error:  # error paths leak too
        if call == 1:
            print(error)
    if call % 1000 == 0:
        print(f"after {call} calls: {resident_bytes()} bytes resident")
        if torch.cuda.is_initialized():
            print(f"  and {torch.cuda.memory_allocated()} bytes allocated on the GPU")
)";

inline constexpr const char* kLoadLibrary = R"(def load_library(path):
    try:
        torch.ops.load_library(path)
    except OSError:  # it does not link what it uses, so that has to be global
        for name in ("libc10.so", "libtorch_cpu.so", *torch.ops.loaded_libraries):
            ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
        torch.ops.load_library(path)


)";

inline constexpr const char* kContents = R"(def contents(value):
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(contents, value)) + "]"
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.layout != torch.strided:
        return contents(value._values() if value.is_sparse else value.values())
    return repr((value.int_repr() if value.is_quantized else value).tolist())


)";

inline constexpr const char* kState = R"(def state(value):
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return contents(value) + (f" with the strides {value.stride()}" if is_dense else "")


)";

/// glibc's cache of small blocks does not fill them, and can be turned off only at start.
inline constexpr const char* kWithoutMallocCache = R"(
if "tcache_count=0" not in os.environ.get("GLIBC_TUNABLES", ""):  # so that malloc fills small blocks too
    os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"})
)";

inline constexpr const char* kTwoFills = R"(seen = []
for fill in (0x00, 0xFF):
    ctypes.CDLL(None).mallopt(-6, 0x100 | (fill ^ 0xFF))  # M_PERTURB: malloc fills new memory with this byte
    outputs = []
    try:
        run()
    except RuntimeError as error:
        outputs.append(error)
    seen.append(contents(outputs))
    print(f"with new memory full of {fill:#04x}: {seen[-1][:2000]}")
if seen[0] != seen[1]:
    sys.exit("the output depends on memory that was never written")
print("the fill changed nothing here; valgrind may show the read")
)";

inline constexpr const char* kChangedInputs = R"(
for name, value, before in inputs:
    if state(value) != before:
        sys.exit(f"the input {name} changed from {before[:2000]} to {state(value)[:2000]}")
)";

inline constexpr const char* kFlatten = R"(def flatten(value):
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in flatten(item)]
    return [] if value is None else [value]


)";

inline constexpr const char* kBackward = R"(def with_gradient(value, leaves):
    for tensor in flatten(value):
        if tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.is_complex()):
            leaves.append(tensor.requires_grad_())
    return value


def backward(result, leaves):
    roots = [one for one in flatten(result) if getattr(one, "requires_grad", False) and one.layout == torch.strided]
    seeds = [torch.rand(one.shape, dtype=one.dtype, device=one.device, generator=torch.Generator(one.device).manual_seed(0)) for one in roots]
    return torch.autograd.grad(roots, leaves, seeds, allow_unused=True)


)";

inline constexpr const char* kPlain = R"(def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    is_dense = value is not None and value.layout == torch.strided
    return value.clone(memory_format=torch.contiguous_format) if is_dense else value


)";

inline constexpr const char* kCompareWithPlain = R"(def numbers(value):
    tensor = torch.as_tensor(value).detach()
    tensor = tensor.int_repr() if tensor.is_quantized else tensor.to_dense()
    return tensor.cpu().to(torch.complex128)


for given, expected in zip(flatten(run()), flatten(run_plain())):
    a, b = numbers(given), numbers(expected)
    finite = b.isfinite()
    largest = b[finite].abs().max().item() if finite.any() else 0
    if a.shape != b.shape or not torch.allclose(a[finite], b[finite], rtol=0, atol=1e-3 * largest):
        sys.exit(f"the call gives\n{given}\nbut on contiguous tensors and without out= it gives\n{expected}")
print("the two calls agree here")
)";

inline constexpr const char* kCompareWithCpu = R"(def on_host(value):
    tensor = torch.as_tensor(value).detach()
    tensor = tensor.int_repr() if tensor.is_quantized else tensor
    return (tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor).cpu()


def agree(a, b):
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if not (a.is_floating_point() or a.is_complex()):
        return torch.equal(a, b)
    finite = b.isfinite()
    largest = b[finite].abs().max().item() if finite.any() else 0
    share = min(800 * torch.finfo(a.dtype).eps, 0.01)
    return torch.equal(a.isfinite(), finite) and torch.allclose(a[finite], b[finite], rtol=0, atol=share * largest)


for given, expected in zip(flatten(run()), flatten(run_plain())):
    a, b = on_host(given), on_host(expected)
    if not agree(a, b):
        sys.exit(f"the device gives\n{a}\nbut the CPU gives\n{b}")
print("the device and the CPU agree here")
)";

}  // namespace memprobe
