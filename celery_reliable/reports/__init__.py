"""Reading the ledger for people: the admin, the commands and the metrics share these."""
