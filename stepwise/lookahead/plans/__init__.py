"""Kept plans: what the scout found in one run, in a form that later runs follow without analysing again.

    building    one pass on unknown inputs, after a run that the scout was in, checked against that run
    recording   notes how each unknown value of that pass is computed, as a formula
    formulas    a formula, and its value in one run
    compiled    a formula's expression as Python's own code, where it only handles plain data
    guards      what the pass assumed of the app, which is checked before each use
    following   fills in the plan's calls as answers arrive, and starts them
    keeping     a graph's plans, and when to build another

A plan begins at a superstep and reaches as far as the first branch or obstacle. Wherever a run leaves it, the scout
takes over.
"""
