"""What a body records, and how a job is read, on the ledger directly."""
