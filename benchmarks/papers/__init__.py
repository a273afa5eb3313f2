"""The experiments of the two papers that leansvm implements, beside their own figures."""
