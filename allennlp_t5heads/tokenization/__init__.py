"""From a folder to token ids and back; training, trimming and extending a vocabulary."""
