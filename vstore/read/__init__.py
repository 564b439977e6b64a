"""From a store to arrays: decode, cache, reader, windows, samples."""
