"""Requests to buckets and web servers, outlasting their outages, and what ETags prove."""
