"""Talking to a bucket: requests for its objects, outlasting outages, and what ETags prove."""
