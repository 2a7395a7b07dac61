"""Agent loops, under `learn`: guessing which tools a model will ask for, and calling ahead on that guess.

transcript        the values in a conversation, and where each came from
odds              a table of evidence that gives a probability
next_tool         which tool comes next
guesser           the likely next calls, and the likely next message
agents            the process's guessers, apart by agent, tenant and credential
budget            which guesses of one run are worth sending
overlap           under `overlap_turns`: a supposed message, and the requests that were sent on it
guessed_pass      which of the calls that follow from a guess are proposed to the launcher
scheduler         has the scout evaluate the loop on a guess, so that middleware, gates and writes hold calls back
stock             a prebuilt loop with nothing added to it, whose calls are built with no evaluation
stock_scheduler   the scheduler for such a loop
"""
