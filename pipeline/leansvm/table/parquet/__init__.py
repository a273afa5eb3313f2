"""Reading and writing Parquet files, including GeoParquet and the output of Spark and Hive."""
