# Two relays for one slot. The one that holds the slot leads, and the other waits as a standby.
#
# Name the image and your servers below. Then:
#
#   kubectl create secret generic postrider --from-file=postgres-password --from-file=rabbitmq-password
#   kubectl apply -f postrider.yaml
#
# A change to the config or the secret reaches the running relays in a minute or two, with no restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: postrider
data:
  postrider.toml: |
    [postgres]
    url = "postgres://relay@db.example.com/shop"
    password = "${file:/etc/postrider-secrets/postgres-password}"

    [rabbitmq]
    url = "amqps://relay@mq.example.com"
    password = "${file:/etc/postrider-secrets/rabbitmq-password}"

    [[outbox]]
    table = "public.outbox"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: postrider
  labels:
    app.kubernetes.io/name: postrider
spec:
  replicas: 2
  strategy:
    # A new pod becomes ready as a standby before an old one stops.
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels:
      app.kubernetes.io/name: postrider
  template:
    metadata:
      labels:
        app.kubernetes.io/name: postrider
    spec:
      # A clean stop takes up to 10 seconds.
      terminationGracePeriodSeconds: 20
      automountServiceAccountToken: false
      # Service links would add variables that start with POSTRIDER_.
      enableServiceLinks: false
      # This lets the reloader signal the relay.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: postrider
      initContainers:
        # A sidecar, which needs Kubernetes 1.29. It sends the relay SIGHUP when the ConfigMap changes.
        - name: reloader
          image: busybox:1.37
          restartPolicy: Always
          command: [sh, -c]
          args:
            - |
              trap 'exit 0' TERM
              # Kubernetes replaces all of a volume's files at once, by moving this link.
              loaded=$(readlink /etc/postrider/..data)
              echo "watching the config"
              while sleep 1; do
                current=$(readlink /etc/postrider/..data)
                if [ "$current" != "$loaded" ] && relay=$(pidof postrider) && kill -HUP $relay; then
                  loaded=$current
                  echo "asked the relay to reload"
                fi
              done
          resources:
            requests: { cpu: 5m, memory: 8Mi }
            limits: { memory: 32Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/postrider, readOnly: true }
      containers:
        - name: postrider
          image: registry.example.com/postrider:0.1.0
          args: [run]
          env:
            - { name: POSTRIDER_CONFIG, value: /etc/postrider/postrider.toml }
            - { name: POSTRIDER_LISTEN, value: "0.0.0.0:9877" }
            - { name: POSTRIDER_LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 9877 }
          # An outage of Postgres or RabbitMQ fails readiness only. The relay outlasts it.
          livenessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            # Raise this with window_bytes, window_events and the size of your largest row.
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            # Use no subPath here: Kubernetes never updates a file that is mounted so.
            - { name: config, mountPath: /etc/postrider, readOnly: true }
            - { name: secrets, mountPath: /etc/postrider-secrets, readOnly: true }
      volumes:
        - name: config
          configMap: { name: postrider }
        - name: secrets
          secret: { secretName: postrider, defaultMode: 0440 }
---
# Scrape each address of this service, in a job named postrider.
apiVersion: v1
kind: Service
metadata:
  name: postrider
  labels:
    app.kubernetes.io/name: postrider
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9877"
spec:
  clusterIP: None
  # A blocked or halted relay is not ready, and that is when its metrics matter most.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: postrider
  ports:
    - { name: http, port: 9877, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: postrider
spec:
  maxUnavailable: 1
  # Relays that are not ready must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: postrider
