"""Where the crop of each stream lies, and which crops are worth drawing."""
