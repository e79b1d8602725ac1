# Puts each node's former plugins back, and hands its running pods back to them.
#
# This DaemonSet has the name of the one in holdfast.yaml, and so takes its place: a node's watch
# has ended before its turn comes, and nothing is left to install the plugins again at a reboot.
# Delete it once it has rolled out.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdfast
  namespace: kube-system
  labels:
    app.kubernetes.io/name: holdfast
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdfast
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: holdfast
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        seccompProfile:
          type: RuntimeDefault
        seLinuxOptions:
          type: spc_t
      initContainers:
        - name: uninstall
          image: localhost/holdfast:0.3.0
          imagePullPolicy: IfNotPresent
          args: [uninstall, --to, /opt/cni/bin]
          env:
            - name: HOLDFAST_HOST_PID
              value: "1"
          securityContext:
            readOnlyRootFilesystem: true
            appArmorProfile:
              type: Unconfined
            capabilities:
              drop: [ALL]
              # holdfast.yaml gives the reason for each.
              add: [DAC_OVERRIDE, NET_ADMIN, NET_RAW, SYS_ADMIN, SYS_CHROOT, SYS_PTRACE]
      containers:
        # A DaemonSet's pod must keep running, and the image has no `sleep`. This follows the
        # container's own log, which stays empty.
        - name: done
          image: localhost/holdfast:0.3.0
          imagePullPolicy: IfNotPresent
          args: [log, --follow]
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
