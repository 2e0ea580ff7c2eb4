"""One attempt: its claim, its body, its outcome and its retries."""
