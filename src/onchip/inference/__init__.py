"""Running a saved model on images, and scoring its outputs."""
