"""Reading and writing CSV files in the dialects that spreadsheets and scripts produce."""
