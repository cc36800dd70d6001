"""Says whether an answer is right: the bound, its allowances, kinks and finite differences."""
