"""One file per objective: its inputs, loss, prediction and scores."""
