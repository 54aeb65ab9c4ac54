"""The constants that steer the default recipe and the choice of forms, each with its evidence.

The evidence is of four kinds:

- Measured: a figure, and how it was taken.
- Derived: it follows from a format, a runtime or another constant.
- Judgement: no comparison with other values is on record.
- Tuned: chosen with a benchmark's evaluation figures in view, so other models may do less well.

Even the values of judgement were kept with the figures of docs/benchmarks.md in view, which are
those of all the values together.
"""

# The default recipe

#: In a folder, one model may amplify another's error. So each must stay this far below the loss
#: that the tolerance allows. Tuned: it was set after whisper's KL came out at 0.0072. With it,
#: that is 0.0022.
CHAINED_MARGIN_DB = 10.0

#: If verification does not find the default's model accurate, further searches may return this
#: share of the weights to float32, and a result must be this many times smaller to be worth having.
#: Judgement. That share alone leaves a model 1.18 times smaller.
MOST_FLOAT_WEIGHT_SHARE = 0.8
LEAST_SHRINK = 1.15

#: A layer is raised if rounding its own input leaves less than this SQNR. Judgement.
LAYER_FLOOR_DB = 25.0

#: The same for a `mixed_precision` config that sets no field. Judgement.
BARE_LAYER_FLOOR_DB = 30.0

#: Fixed scales add error, so they must be predicted to save this share of the time. Judgement.
WORTH_FIXED_SCALES = 0.03

#: Convs become matrix products only if that is predicted to save this share of the time over
#: computing them in float. Judgement: it is the same bar, since these too add error.
WORTH_A_PRODUCT = 0.03

#: Products that miss the layers' floor themselves still replace noisy static Convs if they leave at
#: most this share of the noise. Judgement: it is one bit. In wav2vec2 they leave about a twentieth.
PRODUCT_NOISE = 0.25

#: Tensors that depend on shapes alone are folded if that saves this share of the layers' time, or
#: of their bytes. Judgement: the result is exact, and costs only a few more nodes.
WORTH_PRECOMPUTING = 0.005

#: With free axes, at most this many shapes of the inputs get a folded path, and the runtime holds
#: at most this many bytes of results for one region. Judgement.
MOST_FOLDED_SHAPES = 4
MOST_FOLDED_BYTES = 64 << 20

#: Where the number of a product's rows is free, integers must also be faster at this many.
#: Derived: by then, the time for each row outweighs that of the calls and of reading the weight.
MANY_ROWS = 4096

#: A model with at most this many float weights is taken to stay in the processor's caches.
#: Judgement: they are 16 MB, which a last-level cache usually holds.
CACHED_WEIGHTS = 1 << 22

#: Reading a weight then costs this share of what the table of costs says, so that fewer bytes save
#: less time. Measured by `benchmarks/cost_products.py fit`.
CACHED_WEIGHT_COST = 0.25

#: A product's input columns are in different units if their weights differ by this factor.
#: Derived: the smallest weights then get 4 of int8's 127 levels. That 4 is too few is judgement.
MIXED_UNITS_SPREAD = 32

# Smoothing

#: The share of a layer's rounding noise that is left once its rounding is fitted to data.
#: Measured by the layers' own errors with 8-bit weights, `gptq` over `rtn`, on calibration data:
#: a median of 0.41 for minilm (0.33 to 0.59 for eight layers in ten), and of 0.34 for resnet18
#: (0.06 to 0.64). The value is a little more cautious.
NOISE_AFTER_FITTING = 0.5

#: With safe pairs, the steps between a row's largest weight and its negation.
#: Measured: the median row's largest weight lands on level 114 in resnet18, 102 in efficientnet,
#: 100 in minilm and 99 in distilbert. This is twice 105.
STEPS_WITH_SAFE_PAIRS = 210

#: Finding a batch's real tokens may cost as much as this many tokens do in the layers. A model for
#: which it costs more is not packed unless the user asks. Judgement: one sentence of 20 tokens then
#: loses a tenth at most, and a padded batch gains far more.
PACKING_COST_IN_TOKENS = 2

#: A smoothing Mul costs time in every run, so it must remove this share of a layer's noise.
#: Tuned, from 0.2. Dropping further Muls took minilm from 0.96 to 0.98 of the fastest peer's
#: speed, and its error from 0.0009 to 0.0032.
WORTH_A_MUL = 0.5
#: Before a product that computes in float, a Mul makes the model 8% to 17% slower than float. So it
#: must remove this share, as it does where the input's columns have different units. Judgement.
WORTH_A_MUL_IN_FLOAT = 0.85

#: Factors that cost no time must still remove this share of the noise. Judgement: a smaller
#: predicted gain is taken to lie within the error of the prediction.
WORTH_FOLDING = 0.1

#: Scaling each token takes one more pass than a Mul, so it must leave at most this share of the
#: noise that channel factors would. Judgement.
TOKEN_SCALING_NOISE = 0.5

#: For run-time scales, channels are balanced on as many batches as these multiply-adds allow.
#: Judgement: a batch that takes much work has many rows.
WORK_FOR_BALANCING = 1e11

#: The fewest and the most of those batches. Judgement: the headroom covers the peaks that more
#: batches would show.
BATCHES_FOR_BALANCING = (8, 24)

#: The headroom of a channel with a fixed scale doubles its range if its peak is this many times
#: its root mean square. For a Conv that has seen fewer than ENOUGH_PICTURES, the headroom grows by
#: (ENOUGH_PICTURES / pictures) ** CAUTION_EXPONENT, up to a factor of MOST_CAUTION.
#: Tuned, all four: the formula is not derived. With them, resnet18's KL is 0.0034 from 100
#: pictures, and 0.0027 to 0.0051 from each quarter of those.
CREST_THAT_DOUBLES = 8
ENOUGH_PICTURES = 90
CAUTION_EXPONENT = 3
MOST_CAUTION = 16

#: A mean is moved into a bias only if it is of at least this many rows. Derived: by chance, the
#: mean of n rows holds 1 / n of their power, which must be well under WORTH_FOLDING.
ROWS_FOR_A_MEAN = 32

#: Nor is it moved if that multiplies the noise of any sampled row by more than this, times the
#: factor by which the noise of all falls. A decoder's first token is far from the mean, and all
#: later ones attend to it. Chosen on distilgpt2's calibration text.
MOST_NOISE_FROM_CENTRING = 2.0

# Language models

#: A layer with a scale for each token falls back to blocks if rounding its input leaves less than
#: this SQNR. Judgement: it is about 10 dB under what balanced and mixed channels usually leave.
TOKEN_FLOOR_DB = 30.0

#: Mixing takes as long, for each input value, as this many integer multiply-adds for each channel
#: of a block, and as this many more. Derived from the table of costs, with VNNI.
MIXING_WORK = 3.3
MIXING_PASS_WORK = 60

#: Mixing that makes a product 1% slower must remove this many percent of its noise. Chosen on
#: SmolLM2's calibration text, where it gives most down projections blocks of 64.
NOISE_PER_MIXING_TIME = 0.4

# The search for forms

#: A file that is 1% larger counts as much as a model that is this many percent slower. Judgement.
BYTES_WEIGHT = 2.0

#: The share of time and size that one safer form may add without being measured first, and that
#: all such forms may add together. Judgement. Repeated ratios of speed differ by about 0.02.
NEGLIGIBLE_COST = 0.003
ALL_NEGLIGIBLE_COST = 0.01

#: Whole ranges replace clipped ones if they leave at most this share of the loss. Judgement: a
#: smaller difference is taken for chance.
CLEARLY_BETTER = 0.85

#: At most this share of the weights returns to float32.
#: Derived: with the rest at 8 bits, the file has 0.3 + 0.7 / 4 of its float size, just under half.
FLOAT_WEIGHT_SHARE = 0.3

#: Where the budget's loss is out of reach, the search accepts this much over the least.
#: Judgement: it is 1 dB.
NEARLY_LEAST_LOSS = 1.26

#: Once layers are being raised, 1% of the answers is worth this many percent more time.
#: Tuned: three values were tried on yolov8n and ppocr.
TIME_PER_CHANGED_ANSWER = 15.0

# ONNX and onnxruntime

#: The first opset with the operator Gelu. Derived from its schema.
GELU_OPSET = 20

#: onnxruntime's Conv kernels work on this many channels at once, and its fast integer depthwise
#: kernel takes only a multiple. Measured: static MobileNetV3 blocks of 72 to 200 channels run 1.2
#: to 1.5 times as fast when padded to one, on one thread with VNNI.
CONV_LANES = 16
