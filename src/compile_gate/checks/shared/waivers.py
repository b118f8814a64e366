"""The table of waivers: every rule that softens a verdict, with its evidence and its bound.

Beyond its bound a waiver does not apply, and the finding stands. `docs/waivers.md` lists each row for users.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Waiver:
    """One rule that softens a verdict. Its `bound` is a factor ("x"), a fraction ("%"), bytes ("B") or a count ("")."""

    name: str
    waives: str
    evidence: str
    bound: float
    unit: Literal["x", "%", "B", ""] = "x"


# Trade-offs. Kernels, launches, host calls, guards and device time are only proxies for wall time.

FASTER_CALL = Waiver(
    name="faster call",
    waives="A rise in a stand-in for time only warns if the whole call is proven faster.",
    evidence="A faster algorithm may split an operator in two or three, and a CUDA graph adds copies of its inputs.",
    bound=3,
)
FEWER_FLOPS = Waiver(
    name="fewer FLOPs",
    waives="A rise in a count only warns if FLOPs fell by at least the same factor, and the call seems no slower.",
    evidence="A low-rank layer runs two or three products in place of one, for a tenth of the work.",
    bound=3,
)
LESS_MEMORY = Waiver(
    name="less memory",
    waives="A rise in a count only warns if memory fell by at least the same factor, and the call seems no slower.",
    evidence="Recomputing all activations runs each kernel of the forward twice. Less memory says nothing of time.",
    bound=2,
)

# The autotuner. These need the same graph and the same versions of torch, Triton, CUDA and its libraries.

TUNED_TIME = Waiver(
    name="tuned time",
    waives="A slowdown that other kernels or block sizes can explain is inconclusive, and such a gain is not reported.",
    evidence="On an H100, two cold compiles of one max-autotune graph lay 24% apart.",
    bound=1.5,
)
TUNED_KERNELS = Waiver(
    name="tuned kernels",
    waives="Under max-autotune, more kernels and launches only warn.",
    evidence="One fused template may give way to a library's product, its split-K reduction and the epilogue.",
    bound=3,
)
PADDED_KERNELS = Waiver(
    name="padded kernels",
    waives="More kernels and launches only warn if all that were added pad a matrix product.",
    evidence="Padding adds a copy of each factor and one of the result.",
    bound=4,
)
TUNED_MEMORY = Waiver(
    name="tuned memory",
    waives="More memory per call only warns, and so do as many more bytes at the peak.",
    evidence="Workspaces and padded copies differ. A wider dtype, which doubles the memory, must still fail.",
    bound=1.5,
)

# Times against a stored baseline or a budget.

NOISY_TIME = Waiver(
    name="noisy time",
    waives="A slowdown that is not proven, for all reasons together, is inconclusive or not compared.",
    evidence="Unchanged code has read 1.9 times slower on shared cores, and 3 times slower on another host of a GPU.",
    bound=8,
)
WITHIN_ERROR = Waiver(
    name="within the error",
    waives="A slowdown that is smaller than its own standard error does not even warn.",
    evidence="On a shared CPU, one process differs from a later one by 14% and more.",
    bound=1.2,
)
DISTURBANCE = Waiver(
    name="disturbance",
    waives="On a busy or throttled machine, a slowdown beyond that of eager is inconclusive.",
    evidence="On two shared EPYC cores, the same code's time varied by a factor of two.",
    bound=3,
)
SLOWER_MACHINE = Waiver(
    name="slower machine",
    waives="A slower core, CPU or host of a GPU explains as much as the gate's fixed loop slowed.",
    evidence="On two shared Xeon cores, the loop slowed by up to 62% and unchanged models by up to 90%.",
    bound=3,
)
OTHER_HOST = Waiver(
    name="other host",
    waives="With the same GPU on another host, a longer wall time does not even warn.",
    evidence="Between two hosts of an H100, a training step's wall time moved by a factor of 3.",
    bound=3.5,
)
CPU_DRIFT = Waiver(
    name="CPU drift",
    waives="Wall time on a CPU has this standard error between runs.",
    evidence="On a shared CPU, one process differs from a later one by 14% and more.",
    bound=0.10,
    unit="%",
)
DEVICE_DRIFT = Waiver(
    name="device drift",
    waives="Device time has this standard error between runs.",
    evidence="Compute-bound cases lay within 0.4% of their baselines on another H100.",
    bound=0.004,
    unit="%",
)
STEADY_GPU_DRIFT = Waiver(
    name="steady GPU drift",
    waives="Wall time of a GPU at its power cap, or that waits for one thread, has this standard error between runs.",
    evidence="Runs of a heavy model lay this far apart, as did those on one thread once the host was allowed for.",
    bound=0.02,
    unit="%",
)
UNSTEADY_GPU_DRIFT = Waiver(
    name="unsteady GPU drift",
    waives="Wall time of a GPU that waits for several threads has up to this standard error between runs.",
    evidence="Runs of a training step lay this far apart. The fixed loop does not show the speed of autograd's thread.",
    bound=0.13,
    unit="%",
)

# Counts.

FIXED_BREAK = Waiver(
    name="fixed break",
    waives="After a break is fixed, the graphs may grow to this many times the operators that a call ran in graphs.",
    evidence="A fix rewrites code, as when `torch.where` computes both branches. The bound is a judgement.",
    bound=4,
)
NEWLY_CAPTURED = Waiver(
    name="newly captured",
    waives="For a fixed break, the graphs may also gain this many operators for each that ran outside them.",
    evidence="Graphs also hold views, which are not counted outside them. A loop of 60 operators was captured as 240.",
    bound=10,
)
INLINED_BLOCKS = Waiver(
    name="inlined blocks",
    waives="For a fixed break, a graph that ran several times in a call counts up to this many times.",
    evidence="Blocks that shared a graph are each inlined once their break is gone. Llama 3 405B has 126 of them.",
    bound=128,
    unit="",
)
OTHER_TORCH = Waiver(
    name="other torch",
    waives="With another version of torch, more guards only warn, and so does a known break that is met more often.",
    evidence="Versions guard and split the same code differently. The bound is a judgement, and was not measured.",
    bound=3,
)
OTHER_TORCH_BREAKS = Waiver(
    name="breaks in another torch",
    waives="With another version of torch, new breaks inside torch itself only warn.",
    evidence="The user cannot fix them, and their costs are still judged. The bound is a judgement.",
    bound=5,
    unit="",
)
OTHER_PYTHON = Waiver(
    name="other Python",
    waives="With another version of Python, more host calls only warn.",
    evidence="Python 3.12 inlines comprehensions, and shows threads that 3.11 hides. The bound is a judgement.",
    bound=3,
)
UNSTEADY_HOST_CALLS = Waiver(
    name="unsteady host calls",
    waives="Host calls that differ from pass to pass may rise by three times their spread.",
    evidence="A thread that polls makes more calls in a pass that takes longer, and times vary by a factor of two.",
    bound=3,
)
SCRIPT_MEMORY = Waiver(
    name="script memory",
    waives="A script's peak memory may rise by as much as it was, up to this.",
    evidence="The peak of a whole process holds the compiler's own memory.",
    bound=256 * 2**20,
    unit="B",
)
SMALL_SCRIPT_MEMORY = Waiver(
    name="small script memory",
    waives="However small a script's peak memory was, it may rise by this.",
    evidence="On an H100, a workspace of cuBLAS takes 32 MiB, and a buffer that flushes the L2 cache 50 MiB.",
    bound=64 * 2**20,
    unit="B",
)
SHORTER_SCRIPT = Waiver(
    name="shorter script",
    waives="A script that runs fewer operators in graphs only warns.",
    evidence="A smaller model or fewer steps lower that count too. The bound is a judgement.",
    bound=10,
)

# Compiled values against eager's.

NEAR_THE_REFERENCE = Waiver(
    name="near the reference",
    waives="A value that is about as near to the reference as eager's may lie this many times `rtol` from eager's.",
    evidence="In bfloat16 that is 16%. The logits of a Llama 1B lie 3.3% from eager's, and those of an 8B 7.1%.",
    bound=10,
)
KNOWN_DISTANCE = Waiver(
    name="known distance",
    waives="A value that lies further from eager's only warns, if the baseline's lay about as far.",
    evidence="Two compiles of one model lie about equally far from eager.",
    bound=2,
)
CHANCE_DISTANCE = Waiver(
    name="chance distance",
    waives="The same, if the baseline's value was ill-conditioned, so that its distance was a matter of chance.",
    evidence="A far value lies at least 16% from eager's in bfloat16, and an unrelated one about nine times as far.",
    bound=10,
)
NEAR_TIES = Waiver(
    name="near ties",
    waives="Ill-conditioned integers, such as indices, do not even warn if at most this share of them differ.",
    evidence="Near ties flip some indices in any model. The bound is a judgement.",
    bound=0.25,
    unit="%",
)
ILL_CONDITIONED = Waiver(
    name="ill-conditioned",
    waives="A value passes if perturbed rounding moves eager's own value about as far, in RMS.",
    evidence="The perturbation is of the size of one more rounding, and the furthest of six passes counts.",
    bound=2,
)
ILL_CONDITIONED_DISTANCE = Waiver(
    name="ill-conditioned distance",
    waives="However far the perturbed passes move a value, it may lie only this many times its own size from eager's.",
    evidence="Unrelated values of one size lie 1.4 times that size apart. A kernel that read unset memory gave 1e37.",
    bound=10,
)
ILL_CONDITIONED_ELEMENT = Waiver(
    name="ill-conditioned element",
    waives="The same for the worst element of that value, and for its size.",
    evidence="One element is a smaller sample than all, so it gets twice the room, as it does against the reference.",
    bound=4,
)

# The numbers that a script prints, against those of its eager run.

SCRIPT_ROUNDING = Waiver(
    name="script rounding",
    waives="The tolerance grows from step to step, since each run trains weights of its own.",
    evidence="In 1,000 steps of a small transformer in bfloat16, the loss moved by 1.3% and the gradient norm by 4.9%.",
    bound=0.1,
    unit="%",
)
LAST_DIGIT = Waiver(
    name="last digit",
    waives="A printed number may be off by its last digit.",
    evidence="The last of two significant digits is worth at most a tenth. A single digit, as in 0.0, says too little.",
    bound=0.1,
    unit="%",
)
SCRIPT_NOISE = Waiver(
    name="script noise",
    waives="A number may be off by this many times the most that two eager runs differ by.",
    evidence="With simulated normal noise, correct code failed about 0.01% of the time with three numbers or more.",
    bound=10,
)
SINGLE_NUMBER_NOISE = Waiver(
    name="noise of a single number",
    waives="Few numbers may agree by chance, so that multiple is at least this over the square of their count.",
    evidence="With simulated normal noise, correct code failed 0.3% of the time with one number, and 0.03% with two.",
    bound=200,
)

# The default tolerance of `outputs`.

COARSE_OUTPUT_ROUNDING = Waiver(
    name="coarse output rounding",
    waives="In bfloat16 or float8, an output may move by what rounding is measured or assumed to do.",
    evidence="A Llama 8B in bfloat16 lies 7.1% from eager, and two roundings lie up to 1.4 times as far apart.",
    bound=0.25,
    unit="%",
)
FINE_OUTPUT_ROUNDING = Waiver(
    name="fine output rounding",
    waives="In float16 and wider dtypes, an output may move by what rounding is measured or assumed to do.",
    evidence="float16 and TF32 round eight times as finely as bfloat16.",
    bound=0.04,
    unit="%",
)
INTEGER_OUTPUT_TIES = Waiver(
    name="integer output ties",
    waives="An integer output, such as token ids, may move because near ties fall the other way.",
    evidence="Token ids move by 40% of their size if a third of them are drawn anew, and by 71% if all are.",
    bound=0.40,
    unit="%",
)

# The base revision.

SAME_WRONG_VALUE = Waiver(
    name="same wrong value",
    waives="A wrong value still fails, but is said to be in the base revision too if its error has not grown.",
    evidence="One fault gives errors of about the same size. The bound is a judgement.",
    bound=2,
)
