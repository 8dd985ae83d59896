# The store. If the default storage class cannot do ReadWriteMany, add a storageClassName that can.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kfp-finetune
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
