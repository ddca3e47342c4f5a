"""What gpu-check runs, the most important first, and what a sound GPU and a sound memprobe answer."""

from __future__ import annotations

from typing import NamedTuple


class Step(NamedTuple):
    name: str
    line: str
    expected: tuple[str, ...] = ("pass",)  # statuses or kinds of finding; some results may also be skips
    says: tuple[str, ...] = ()  # what its JSON must hold
    scene: str = ""  # of scenes.py, for `run`
    is_also_simulated: bool = False  # `fit` runs the same scene, and must give the same peak


GPU = "--device cuda:0"
TOOL = f"{GPU} --sanitizer compute-sanitizer:"
BAD_INDEX = f"op aten::index_select f32:4 0 i64:1=9 {GPU}"
BATCH = "'namedtuple(f32:2x3,dict(ids=i64:4,name=str),list(f32:1))'"
HUNT = f"hunt --cases 50 --jobs 1 {GPU}"
MODELS = ("perceptron", "encoder", "resnet")
REJECTED = ("rejected",)
# Which calls NVIDIA's libraries refuse depends on their version. None may be a device error.
MAY_REFUSE = ("pass", "rejected")
# A hunt may well find a fault in PyTorch. The summary then shows it.
MAY_FIND = ("pass", "fail")

# It needs only the driver. Where it cannot be checked, nothing else is tried.
FIRST = Step("align", f"align {GPU}")

STEPS = [
    Step("selftest", f"selftest {GPU}"),
    Step("topk", f"topk {GPU}", says=("compute-sanitizer:memcheck",)),
    Step("roialign", f"roialign {GPU}"),
    Step("leak", f"leak {GPU}"),
    Step("pin", f"pin --size 1MiB,64MiB --batch {BATCH} {GPU}"),
    Step("align-torch", f"align --allocator torch --size 2,1KiB,2MiB --samples 100 {GPU}"),
    Step("run-planted", f"run {GPU}", ("out-of-bounds-write",), ("write_past_end",), "planted_kernel"),
    Step("run-twin", f"run {GPU}", scene="clean_kernel"),
    Step("run-training", f"run {GPU}", scene="training"),
    Step("run-torch-fault", f"run {GPU}", ("out-of-bounds-read",), ("aten::", "values.neg()"), "shrunk_storage"),
    Step("peak", f"run --peak {GPU}", says=('"role": "parameters"', "pinned memory took"), scene="with_peak"),
    Step("peak-training", f"run --peak {GPU}", scene="training"),
    Step("peak-refused", f"run --peak {GPU}", ("out-of-memory",), ("512 MiB was refused",), "out_of_memory"),
    *(Step(f"fit-{model}", f"run --peak {GPU}", scene=model, is_also_simulated=True) for model in MODELS),
    Step("assert", BAD_INDEX, REJECTED, ("Assertion",)),
    Step("nvrtc", f"op aten::exp2 f32:100 {GPU}"),
    Step("initcheck", f"op aten::unique_consecutive i64:6=1,1,2,2,2,3 {TOOL}initcheck"),
    Step("cublas", f"op aten::_int_mm i8:17x16:transposed i8:16x16 {GPU}", MAY_REFUSE),
    Step("cusparse", f"op aten::mm bf16:4x4:csr:nnz5 bf16:4x4:csr:nnz5 {GPU}", MAY_REFUSE),
    Step("racecheck", f"op aten::sum f32:1000 {TOOL}racecheck"),
    Step("synccheck", f"op aten::sum f32:1000 {TOOL}synccheck"),
    Step("on-cpu", f"op aten::_pack_padded_sequence f32:3x2x4 i64:2:cpu=3,2 false {GPU}"),
    Step("hunt", f"{HUNT} aten::_pack_padded_sequence.default aten::topk.default", MAY_FIND, ("passed_cases",)),
    Step("leaks-planted", f"run --leaks {GPU}", ("leak",), ("device-tensors", "kept[*]"), "hoarding"),
    Step("leaks-twin", f"run --leaks {GPU}", scene="steady"),
    Step("run-plain", "run", says=("device memory was not checked",), scene="clean_kernel"),
    Step("run-child", f"run {GPU}", ("out-of-bounds-write",), ("write_past_end",), "planted_in_child"),
    Step("run-assert", f"run {GPU}", REJECTED, ("device-side assert",), "bad_index"),
    Step("run-matmul", f"run {GPU}", scene="matmul"),
    Step("run-attention", f"run {GPU}", scene="attention"),
    Step("run-triton", f"run {GPU}", scene="triton_kernel"),
    Step("assert-bands", f"{BAD_INDEX} --sanitizer none", REJECTED, ("Assertion",)),
    Step("topk-bands", f"topk {GPU} --sanitizer none"),
    Step("backward", f"op aten::mm f32:3x4 f32:4x5 --backward --equivalent {GPU}"),
    Step("hunt-asserts", f"{HUNT} aten::index_select.default aten::neg.default", MAY_FIND, ("passed_cases",)),
    # Its time must stay well under the 45 s that deploy/slurm/health-check allows.
    Step("health-check", "check --level quick --require torch --require cuda"),
    Step("topk-sweep", f"topk --shape 8x64 --k 4 --sweep 50 --max-memory 512MiB {GPU}"),
]
