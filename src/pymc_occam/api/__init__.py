"""The public calls: each reads the user's models and hands them to the NumPy core."""
