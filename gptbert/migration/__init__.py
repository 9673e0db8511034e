"""The rules of earlier formats. Nothing else knows that they existed."""
