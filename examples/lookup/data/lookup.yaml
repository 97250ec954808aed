_target_: lookup.Lookup
