"""What a run would need of a TPU that is not here."""
