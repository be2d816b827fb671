"""The one maximiser: a batched ascent from each of many starts."""
