# One team's read-only view of the models that all teams share. A volume binds to one claim, so each
# team needs this pair, with a volume name of its own, over the same export.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: shared-models-team-a
spec:
  accessModes: [ReadOnlyMany]
  capacity:
    storage: 1Ti
  storageClassName: ""
  nfs:
    server: nfs.example.com
    path: /exports/models
    readOnly: true # KFP cannot mount a claim read-only, so the volume itself must be.
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shared-models
spec:
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  volumeName: shared-models-team-a
  resources:
    requests:
      storage: 1Ti
