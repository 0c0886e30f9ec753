"""Event sources: tape files, ORATS, live bar vendors, a Kafka bridge and a market simulator."""
