"""A scripted model, which uses the same transforms, retries and tool loop as a real model."""
