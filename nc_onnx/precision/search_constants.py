"""The constants that steer the search for forms."""

#: If verification does not find the default's model accurate, the search runs again with its
#: floor raised by each of these in turn. Judgement: a near miss is the usual case, and every
#: decibel costs speed.
RAISING_STEPS_DB = (3.0, 6.0, 9.0)

#: One model is surely better than another if it has less loss under this share of the random
#: weightings of the samples. Judgement.
SURELY = 0.9

#: The first model that is tried is predicted to have this share of the loss that is allowed.
#: Judgement: a near miss costs a whole trial.
AIM = 0.9

#: Besides what was measured, the layers share this much of the allowed loss by their estimates.
#: Judgement.
UNSEEN_HARM = 0.1

#: Once the loss is within its limit, such precision may add this share of time and size, or as
#: much for each bit that it gains. Judgement.
MOST_TIME_FOR_PRECISION = 0.03

#: A whole model is judged on as many batches as this allows. Judgement: it is about three seconds.
JUDGED_WORK = 1e11

#: Ranking the layers may take as long as this many float passes over the samples, or this much
#: work if that is more. Judgement: fitting takes about five passes.
RANKING_PASSES = 2

LEAST_RANKING_WORK = 4e11

#: The same for a budget of size, which changes the form of every layer. Judgement.
SIZE_RANKING_WORK = 4e12

#: Building and loading a model, for each of its nodes. Measured: about a millisecond.
WORK_PER_NODE = 3e7
