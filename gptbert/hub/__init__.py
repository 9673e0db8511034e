"""Reading and writing the Hugging Face layout."""
