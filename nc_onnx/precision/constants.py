"""The constants that steer the choice of forms, each with the evidence behind it."""

#: The share of a layer's rounding noise that is left once its rounding is fitted to data.
NOISE_AFTER_FITTING = 0.5

#: A file that is 1% larger counts as much as a model that is this many percent slower.
BYTES_WEIGHT = 2.0

#: The share of time and size that one safer form may add without being measured first...
NEGLIGIBLE_COST = 0.003
#: ...and that all such forms may add together.
ALL_NEGLIGIBLE_COST = 0.01

#: Whole ranges replace clipped ones if they leave at most this share of the loss.
CLEARLY_BETTER = 0.85

#: At most this share of the weights returns to float32, which keeps the file half the size.
FLOAT_WEIGHT_SHARE = 0.3

#: Where the budget's loss is out of reach, the search accepts this much over the least: 1 dB.
NEARLY_LEAST_LOSS = 1.26

#: Once layers are being raised, 1% of the answers is worth this many percent more time.
TIME_PER_CHANGED_ANSWER = 15.0
