# One device. The other options of this group set `strategy` and `devices`.
{}
