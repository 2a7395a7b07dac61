"""Rehearsals: the scout goes over a finished run again, under settings that the user has not chosen.

They are the evidence for `stepwise suggest`. A rehearsal sends nothing, runs on a thread of its own after the run has
returned, and is made once for each shape of run and state of the source. `trace.rehearsals` stores it.

| Module | Job |
|---|---|
| `opening` | All that a run itself touches |
| `allowance` | How much time the whole process gives them |
| `rehearse` | Whether a run is worth one, and which settings to try |
| `evaluator` | One pass: it takes the branches that the run took, and notes which functions are in the way |
| `matching` | Pairs the predicted calls with the run's spans, and works out what each would have waited for |
"""
