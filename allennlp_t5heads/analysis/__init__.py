"""Looking inside a model: attention maps, head diversity and exposure bias."""
