"""`stepwise demo`: an agent, a stand-in for its model and its search service, and the command."""
