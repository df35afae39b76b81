"""From a user's files to records: tables, texts, ratings and images."""
