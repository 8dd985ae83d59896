# Many provisioners hand a new volume to root, and the steps run as user 1000. Once:
#   kubectl create -f manifests/own-volume.yaml -n NAMESPACE
apiVersion: batch/v1
kind: Job
metadata:
  generateName: kfp-finetune-own-volume-
spec:
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels:
        sidecar.istio.io/inject: "false"
    spec:
      restartPolicy: Never
      containers:
        - name: chown
          image: docker.io/library/busybox:1.36
          command: [chown, "1000:1000", /store]
          securityContext:
            runAsUser: 0
          volumeMounts:
            - { name: store, mountPath: /store }
      volumes:
        - name: store
          persistentVolumeClaim:
            claimName: kfp-finetune
