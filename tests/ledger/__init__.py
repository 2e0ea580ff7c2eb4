"""The rules of the ledger, with no worker."""
