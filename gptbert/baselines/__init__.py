"""The LSTM, ELMo and CoVe, with their objectives."""
