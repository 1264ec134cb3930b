"""One job on several hosts."""
