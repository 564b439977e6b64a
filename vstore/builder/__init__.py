"""From files to a store: discover -> scan -> plan -> write."""
