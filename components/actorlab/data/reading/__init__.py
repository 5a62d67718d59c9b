"""Reading the files that users bring: tables, documents and pickles."""
