"""The Python side of `memprobe fit`: it counts a job's steps, ends the job, and lets it be one rank of many."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator, NoReturn

# As SimulationFact has them.
LACKS_CUDA, HAS_OPTIMIZER, HAS_EVALUATED, STEPS_DIFFER, HAS_UPDATED = 2, 4, 8, 16, 1024
# How many steps must follow the last new high: where each asks for the same bytes, and where they differ.
LIKE_STEPS, UNLIKE_STEPS = 3, 200
# A job that keeps less than this from each step, such as its loss, has settled.
LEAST_GROWTH_BYTES = 64 << 10
# A job whose steps are quick goes further, as later batches may differ.
CHEAP_SECONDS, MOST_CHEAP_STEPS = 1, 64
MOST_SECONDS_AT_EXIT = 10
TRANSFORMERS_TRAINER = "transformers.trainer"
TRAINER_MODULES = TRANSFORMERS_TRAINER, "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"


def leave() -> "NoReturn":
    import contextlib

    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(0)


def leave_if_another_rank() -> None:
    if os.environ.get("RANK", "0") != "0" or os.environ.get("LOCAL_RANK", "0") != "0":
        os._exit(0)


def wait_for_autograd() -> None:
    """Autograd's thread for a GPU needs the GIL to clean up after `backward` has returned, and PyTorch aborts if Python
    is shutting down by then. With kernels that take no time, a job may well end that soon."""
    import contextlib
    import time

    def is_at_work(thread: str) -> bool:
        # Reading gives up the GIL, so a thread that waited for that is awake.
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as file:
            name, _, rest = file.read().rpartition(b") ")
            return b"(pt_autograd_" in name and not rest.startswith(b"S")
        return False

    deadline = time.monotonic() + MOST_SECONDS_AT_EXIT
    while time.monotonic() < deadline and any(map(is_at_work, os.listdir("/proc/self/task"))):
        time.sleep(0.01)


def start() -> None:
    import atexit
    import ctypes

    import torch

    gpu = ctypes.CDLL("libcuda.so.1")
    if torch.version.cuda is None:
        gpu.memprobe_note_fact(LACKS_CUDA)
        gpu.memprobe_end_job()
        leave()
    gpu.memprobe_values_library.restype = ctypes.c_char_p
    gpu.memprobe_asked_steps.restype = ctypes.c_int64
    library = gpu.memprobe_values_library(os.fsencode(os.path.dirname(torch.__file__)))
    if not library:
        leave()
    ctypes.PyDLL(os.fsdecode(library)).memprobe_compute_values()
    observe = torch._C._cuda_attach_out_of_memory_observer
    torch.cuda._lazy_call(lambda: observe(lambda *_: gpu.memprobe_note_refusal()))
    atexit.register(wait_for_autograd)
    read_whole_numbers_as_such(torch)
    Steps(torch, gpu)
    if torch.distributed.is_available():
        stand_in_for_other_ranks(torch, gpu)


def read_whole_numbers_as_such(torch: "Any") -> None:
    """`int(lengths.max())` may well be a size, though the tensor has floats. A guessed whole number is noticed."""
    to_int = torch.Tensor.__int__

    def by_whole_number(tensor: "Any") -> "Any":
        return to_int(tensor.long() if tensor.is_cuda and tensor.is_floating_point() else tensor)

    torch.Tensor.__int__ = by_whole_number


def ask_trainer_to_evaluate() -> bool:
    """A Trainer of transformers or Lightning that has data for an evaluation can be told to run it after this step."""
    frame: Any = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        # Up to Python 3.12, reading `f_locals` keeps a frame's tensors alive, so the job's own frames are left alone.
        trainer: Any = frame.f_locals.get("self") if module in TRAINER_MODULES else None
        if trainer is not None and isinstance(trainer, frame.f_globals["Trainer"]):
            if module == TRANSFORMERS_TRAINER:
                trainer.control.should_evaluate = trainer.eval_dataset is not None
                return bool(trainer.control.should_evaluate)
            trainer.val_check_batch = 1
            trainer.check_val_every_n_epoch = trainer._val_check_time_interval = None
            return bool(trainer.enable_validation)
        frame = frame.f_back
    return False


class Steps:
    """A step is one of each optimizer, so gradients may accumulate over any number of batches."""

    def __init__(self, torch: "Any", gpu: "Any") -> None:
        import functools
        import importlib
        import weakref

        self.torch, self.gpu = torch, gpu
        self.counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.number = self.quiet_steps = self.like_steps = 0
        self.asked = self.volume = self.live = 0
        self.peaks = (0, 0)
        self.differ = self.has_evaluated = self.has_asked_for_evaluation = False
        self.began = 0.0
        make, train = torch.optim.Optimizer.__init__, torch.nn.Module.train

        @functools.wraps(make)
        def note_optimizer(optimizer: "Any", *arguments: "Any", **options: "Any") -> None:
            make(optimizer, *arguments, **options)
            self.counts[optimizer] = 0
            gpu.memprobe_note_fact(HAS_OPTIMIZER)

        @functools.wraps(train)
        def note_evaluation(self: "Any", mode: bool = True) -> "Any":
            if not mode and steps.number > 0:
                steps.has_evaluated = True
                gpu.memprobe_note_fact(HAS_EVALUATED)
            return train(self, mode)

        steps = self
        torch.optim.Optimizer.__init__ = note_optimizer
        torch.nn.Module.train = note_evaluation
        hooks = importlib.import_module("torch.optim.optimizer")
        hooks.register_optimizer_step_post_hook(torch._disable_dynamo(lambda optimizer, *_: self.after(optimizer)))

    def after(self, optimizer: "Any") -> None:
        self.counts[optimizer] = self.counts.get(optimizer, 0) + 1
        self.gpu.memprobe_note_fact(HAS_UPDATED)
        # An optimizer that has not stepped yet has no state, so it is waited for, though not for ever.
        number = max(min(self.counts.values()), self.counts[optimizer] - UNLIKE_STEPS)
        if number <= self.number or not self.torch.cuda.is_initialized():
            return
        self.number = number
        has_settled = self.has_settled()
        self.gpu.memprobe_note_step(number, self.quiet_steps == 0)
        limit = self.gpu.memprobe_asked_steps()
        if number == limit - 1 and self.gpu.memprobe_repeats_settled_run() and not self.has_evaluated:
            ask_trainer_to_evaluate()
        if self.is_done(has_settled) if limit == 0 else number >= limit:
            self.gpu.memprobe_end_job()
            leave()

    def is_done(self, has_settled: bool) -> bool:
        import time

        self.began = self.began or time.monotonic()
        is_cheap = self.number < MOST_CHEAP_STEPS and time.monotonic() - self.began < CHEAP_SECONDS
        if self.has_asked_for_evaluation:
            return True
        if not has_settled or is_cheap:
            return False
        self.has_asked_for_evaluation = not self.has_evaluated and ask_trainer_to_evaluate()
        return not self.has_asked_for_evaluation

    def has_settled(self) -> bool:
        all_stats = [self.torch.cuda.memory_stats(index) for index in range(self.torch._C._cuda_getDeviceCount())]

        def total(name: str) -> int:
            return sum(stats.get(name, 0) for stats in all_stats)

        asked, live = total("requested_bytes.all.allocated"), total("requested_bytes.all.current")
        peaks = (total("requested_bytes.all.peak"), total("reserved_bytes.all.peak"))
        is_rising = (
            peaks[0] - self.peaks[0] > LEAST_GROWTH_BYTES
            or peaks[1] > self.peaks[1]
            or live - self.live > LEAST_GROWTH_BYTES
        )
        is_like_last = abs(asked - self.asked - self.volume) <= LEAST_GROWTH_BYTES
        # The first step makes the optimizer's state, and DDP makes its buckets anew in the second.
        if not is_like_last and self.number > 3:
            self.differ = True
            self.gpu.memprobe_note_fact(STEPS_DIFFER)
        self.like_steps = self.like_steps + 1 if is_like_last else 1
        self.quiet_steps = 0 if is_rising else self.quiet_steps + 1
        self.asked, self.volume, self.live, self.peaks = asked, asked - self.asked, live, peaks
        if self.differ:
            return self.quiet_steps >= UNLIKE_STEPS
        return self.like_steps >= LIKE_STEPS and self.quiet_steps >= LIKE_STEPS - 1


def stand_in_for_other_ranks(torch: "Any", gpu: "Any") -> None:
    """The first rank goes on alone. It meets nobody, and the simulated NCCL answers as if all ranks were like it."""
    c10d = torch.distributed.distributed_c10d

    def meet_nobody(_url: str, rank: int = -1, world_size: int = -1, **_: "Any") -> "Iterator[tuple[Any, int, int]]":
        if rank > 0:
            leave()
        yield torch.distributed.HashStore(), 0, world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", 1))

    make_group = c10d._new_process_group_helper

    def make_group_without_gloo(
        size: int, rank: int, ranks: "Any", backend: "Any", *more: "Any", **options: "Any"
    ) -> "Any":
        if size > 1 and "gloo" in str(backend):
            gpu.memprobe_note_unknown(b"a process group on gloo, which would wait for the other ranks")
            gpu.memprobe_end_job()
            leave()
        options.pop("device_id", None)  # with it, NCCL would split groups off, and need all ranks to learn their sizes
        return make_group(size, rank, ranks, backend, *more, **options)

    c10d.rendezvous = meet_nobody
    c10d._new_process_group_helper = make_group_without_gloo
