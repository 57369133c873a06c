"""Commands, corpus files, checkpoints and plots around the model code."""
