"""One file per check. Each takes a Trial and gives an Outcome."""
