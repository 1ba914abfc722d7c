"""Every number that decides a verdict, a warning or a recommendation. docs/verdicts.md gives the rules.

Unless a source is named, a value was chosen to lie between the healthy and the faulty models of the tests.
"""

from typing import NamedTuple


class Tolerance(NamedTuple):
    gradient: float  # relative error against fp32 above which a trial is degraded
    output: float  # relative error of one output that ordinary rounding does not explain
    wrap: float  # relative gradient error that a wrapper may cause by reordering sums


# One step beside the same step in fp32. The built-in recipes stay under a quarter of these.
TOLERANCES = {
    "fp32": Tolerance(1e-3, 1e-3, 1e-3),
    "tf32": Tolerance(0.1, 0.05, 0.02),
    "bf16": Tolerance(0.3, 0.15, 0.06),
    "fp16": Tolerance(0.1, 0.04, 0.02),
}
TRACED_SHARE = 1 / 4  # of the gradient tolerance: enough where a wrong output was traced to one op
SENSITIVITIES = 2  # where no op is the cause, the error must be so many times fp32's own sensitivity
NUDGE_SPACINGS = 2  # how far the weights are moved to measure that sensitivity, in the format's spacing
FEW_SCORES = 8  # so few, as one for each head, may all lie within a spacing by chance
BATCHES_TO_CONFIRM = 3  # of which most must share such an error, as one batch can be ill-conditioned
LEAST_NORM_SHARE = 0.1  # of the first gradient norm: the least divisor, as gradients vanish near a minimum
LEAST_GRADIENT_IN_EPS = 0.1  # far below Adam's eps, a gradient makes no update in fp32 either
FLUSHED_SHARE = 0.5  # of a module's squared gradient that underflow must take to be a fault

# A quantised product beside the exact one, by the format's bits. docs/figures.md has healthy models' errors.
PRODUCT_LIMITS = {8: 0.25, 4: 0.6}
OUTLIER_RATIO = 30  # times the typical token or channel, from which one is named
STANDS_OUT = 3  # times the typical layer's error, from which a product is named for a gap to the twin
MOST_OF_THE_MODEL = 0.5  # of the layers and of their weights: beyond it, a finer scaling is tried first

# Naming the op at fault.
SUDDEN_ERROR = 8  # times the error of its inputs, above which one op is the cause
EXPLAINED_SHARE = 0.5  # of the gradient error that rounding one input must cause alone, to be named
INHERITED_SHARE = 0.5  # of an op's absolute error that an input must have, for the blame to pass to it
FP32_ROUNDING = 1e-5  # a relative error below this is not due to a narrower format; fp16's is 2e-4
LIVES_ON_SHARE = 0.5  # of the output tolerance that later values must keep for an error to matter
FLUSHED_BY_AN_OP = 0.3  # the share of values that an op must flush to zero to be named for it

# A wrapped step beside the unwrapped one.
REPEAT_SHARE = 1 / 4  # of the wrap tolerance: how far the same kernels may differ from run to run
REPEAT_ERROR_ON_A_CPU = 1e-6  # whose kernels always add in one order
NOISE_ON_ZEROS = 1e-6  # what an fp32 sum of terms near 1 leaves in another order, where it should be 0
RANKS_APART = 1e-9  # relative difference of two ranks' fp64 checksums of one weight

# Lost updates, as shares beyond what fp32 loses.
STALLED_SHARE = 0.9  # broken, unless the loss keeps up
MOSTLY_LOST_SHARE = 0.5  # degraded
NOTABLY_LOST_SHARE = 0.1  # named as the cause of a gap to the twin
KEPT_UP_SHARE = 0.5  # of the twin's progress
CLEAR_PROGRESS = 5  # floors by which the twin's loss must fall for keeping up to mean anything
MOVED_SHARE = 0.5  # of the movement or decay that is due, below which a tensor counts as stuck
SLOWED_SHARE = 0.85  # the same for naming a buffer as the cause of a held-out gap, and for curing it
UNDER_AUTOCAST_SHARE = 0.5  # of those two with fp32 weights, where few buffers are 16-bit and more must show
STEADY_POINTS = 3  # growing distances that a buffer needs if it did not move in the first step
LEAST_MOVEMENT = 1e-6  # of a buffer's size: less is fp32's own rounding
STILL_MOVING = 1.2  # the least growth of its distance over the run's second half; a random walk has 1.41
FAR_MOVEMENT = 0.1  # of its size, beyond which it need not be moving still
SAME_PUSH = 2  # standard errors by which a buffer's due moves must agree in direction, where there is no twin

# What needs no replay.
SKIPS_IN_A_ROW = 8  # a scale that has grown too far costs one or two
FEWEST_UPDATES_SEEN = 3  # by then each probe of a watched run has had its first turn

# Outlooks. benchmarks/long_runs.py sets them beside runs of 1,500 steps.
DEFAULT_TOTAL_STEPS = 10_000
LOST_IN_THE_LONG_RUN = 0.1  # of the updates, each weighted by its rate
LOST_DECAY = 0.1  # by which the weights would have shrunk over the run
STUCK_MEMORIES = 2  # how often a moving average should forget its past in the run, for a stuck one to matter

# The loss beside the twin's.
WINDOW_SHARE, LONGEST_WINDOW = 5, 50  # the final loss is the mean of the last fifth, of at most 50 steps
FLOOR_SHARE = 0.01  # of the twin's final loss plus its progress: a gap this small is never a fault
HELD_OUT_FLOOR_SHARE = 0.03  # the same for the held-out loss, which is of one moment and not a mean
QUANTISED_FLOORS = 3  # times the floor, in 8 and 4 bits, which raise a trained model's loss by a percent
NOISE_MULTIPLE = 3  # the usual three standard deviations
FEWEST_REPLICAS, MOST_REPLICAS = 3, 6  # fp32 runs that measure the noise; the most for a close call
BEYOND_DOUBT = 3  # tolerances, above which a gap is no close call
ON_THE_GRID_SHARE = 0.9  # of the weights that are exact in 16 bits at the start, for the loss to lag
EPS_SLACK = 5  # floors by which a fix's larger eps may leave the loss above the original twin's

# Divergence, in multiples of the first loss's size.
DIVERGED_RISE = 0.5
EXPLODED_RISE = 2  # after such a peak, any rise counts
DEEP_FALL, FALL_UNDONE = 0.5, 0.75  # as does one after such a fall, of which so much is undone
LEAST_RISE, MANY_TIMES = 1e-3, 1000  # a loss that starts under the first must rise by it, or by the second
BLOWN_UP = 100  # times the first loss, or 1 if that is more: beyond any scatter, and any GAN's wandering

# A rise beside the scatter of the losses.
RISE_DEVIATIONS = 3.5  # standard errors; with 3, up to 3% of simulated noisy runs counted as diverged
CONFIRMED_DEVIATIONS = 1  # are enough where the first batch, tried again, has risen too
SCATTER_STEPS = 32  # at each end of the run, at least, from which the scatter is taken
FEW_STEPS = 2  # a scatter taken from n steps is widened by this over n, much as Student's t is
SIGN_CHANGES = 3  # from which a loss wanders around zero, as a policy gradient's does

# Warnings.
SHAKEN_SHARE, LEAST_SHAKE = (
    0.5,
    0.02,
)  # of a weight's size, or at least a usual initial size: training's reach
LOW_HEADROOM = 2
LOGIT_HARM, LOGIT_DIVERGENCE = 1e3, 1e4  # Wortsman et al. 2023
LOG_Z_DRIFT = 30
SPIKE_DEVIATIONS, SPIKE_HISTORY, SPIKE_START = 6, 128, 16  # the first two are OLMo 2's
SPIKY_SHARE = 0.05  # of the steps
FAR_BELOW_TWIN = 20  # floors

# Findings.
SAME_FACTOR = 0.02  # by which two weights of a loss may differ, as in 16 bits
WRONG_FACTOR = 1.4  # from which micro-batches' weights do not add up to 1; ranks' counts of tokens vary
UNEVEN_NOTE, UNEVEN_FAULT = 0.02, 0.1  # shares of the weight that go to the wrong micro-batches
LEAST_LOSS_SCALE = 16  # below which gradients may be divided for another reason
SMALLEST_LIMIT, LARGEST_LIMIT, NO_LIMIT = 0.05, 100, 1e4  # of clipping: the usual range, and a mere reading
DEAD_RATE, FAINT_RATE = 1e-6, 1e-3  # of the peak
LONGEST_WARM_UP = 60  # epochs
DRIFT_SHARE = 0.01  # of the way that a weight has moved, by which ranks may differ
AVERAGED_SHARE = 0.6  # of their last distance, below which ranks have been brought together
REPEATED_ROWS, BY_CHANCE = 0.1, 0.02  # shares: of rows from two workers; of those, that come twice from one
SHARED_ROWS = 0.45  # of a rank's rows, that another has in the same step
RECOMPUTED_ERROR = 0.02  # beyond kernels that add in another order each time
LARGE_PART = 0.25  # of a model's weights, which may be left out of the optimizer on purpose

# Leaks, as shares of the spread of an output. Rounding gave 3e-7 at most, and the weakest real leak 5e-3.
LEAK, LEAK_WHEN_RESIZED = 1e-4, 1e-3  # tensors of another shape are summed in another order
LEAK_IN_A_TRACE = 3e-5  # of one value
PADDED_LOSS = 0.05  # of the loss; less may be a router's penalty
SHIFTED_SHARE, COPIED_SHARE = 0.6, 0.98  # of the targets that must equal an input; denoising copies fewer
AWAKE_SIZE = 0.05  # that a weight of zeros is given

# A script's own losses beside its fp32 trial's.
SCRIPT_GAP, SCRIPT_GAP_16 = 1e-3, 0.1  # shares of the loss; the second where the script runs in 16 bits
SCRIPT_EARLY_STEPS, SUDDEN_GAP = 12, 30  # after the first, a gap must be so many times any before it

# Forecasts of growth.
FEWEST_POINTS = 5
LEAST_GROWTH = 1.05
MOST_SCATTER = 0.12  # of the growth seen, both as logarithms
# Early growth usually levels off, and the faster a law grows, the less far it can be trusted.
REACH_OF_A_LINE, REACH_OF_A_CURVE = 50, 5  # times the steps run
CURVE_EVIDENCE = 2  # a curve may be trusted for so many times the growth seen above 1, as logarithms
NOT_SLOWING = 0.7  # the least slope of the later points, over that of all

# Recommendations.
SAME_SPEED = 1.03  # step times vary by about as much from run to run
SAME_MEMORY = 1.01
USABLE_MEMORY_SHARE, RESERVED_BYTES = 0.9, 1e9  # for the allocator's fragments, and for CUDA and NCCL


def comparison_window(steps: int) -> int:
    """How many steps are averaged when two runs' losses are compared."""
    return min(steps, max(2, min(steps // WINDOW_SHARE, LONGEST_WINDOW)))
