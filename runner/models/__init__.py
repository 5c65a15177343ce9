"""The built-in decoder, a user's model, their losses, and the files of `transformers`."""
