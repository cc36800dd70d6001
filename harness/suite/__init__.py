"""Cases as pytest items. Workers collect and judge them; one controller keeps the results."""
