# What leaves this channel is deleted from the clusters. `clm plan` lists each deletion first.
prune: true
# With `repair`, an object that someone has changed or deleted is put back.
drift: report
# Change it with kubernetes_version. No cluster then skips a minor version, or is taken back across one.
milestone: kubernetes-1.35
