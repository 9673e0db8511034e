"""Reading the Hugging Face layout."""
