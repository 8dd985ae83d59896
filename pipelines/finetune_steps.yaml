# PIPELINE DEFINITION
# Name: finetune-steps
# Description: Fine-tune a language model as a part of your own pipeline. A rejection is a status.
# Inputs:
#    dataset: str
#    epochs: int [Default: 3.0]
#    gpus_per_node: str [Default: 'auto']
#    image: str [Default: '']
#    learning_rate: str [Default: 'auto']
#    method: str [Default: 'lora']
#    model: str
#    name: str [Default: '']
#    num_nodes: int [Default: 1.0]
#    output: str [Default: '']
#    prompt_column: str [Default: '']
#    response_column: str [Default: '']
#    settings: dict [Default: {}]
# Outputs:
#    model: str
#    model_artifact: system.Model
#    report: str
#    status: str
components:
  comp-check:
    executorLabel: exec-check
    inputDefinitions:
      parameters:
        dataset:
          parameterType: STRING
        defaults:
          parameterType: STRING
        epochs:
          defaultValue: 3.0
          isOptional: true
          parameterType: NUMBER_INTEGER
        gpus_per_node:
          defaultValue: auto
          isOptional: true
          parameterType: STRING
        image:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        kind:
          parameterType: STRING
        learning_rate:
          defaultValue: auto
          isOptional: true
          parameterType: STRING
        method:
          defaultValue: lora
          isOptional: true
          parameterType: STRING
        model:
          parameterType: STRING
        name:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        num_nodes:
          defaultValue: 1.0
          isOptional: true
          parameterType: NUMBER_INTEGER
        output:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        prompt_column:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        response_column:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        run_id:
          parameterType: STRING
        settings:
          parameterType: STRUCT
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
  comp-deliver:
    executorLabel: exec-deliver
    inputDefinitions:
      parameters:
        fail_if_rejected:
          parameterType: BOOLEAN
        run:
          parameterType: STRING
    outputDefinitions:
      parameters:
        model:
          parameterType: STRING
        report:
          parameterType: STRING
        status:
          parameterType: STRING
  comp-download:
    executorLabel: exec-download
    inputDefinitions:
      parameters:
        run:
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      parameters:
        run:
          parameterType: STRING
    outputDefinitions:
      artifacts:
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        scores:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
  comp-prepare:
    executorLabel: exec-prepare
    inputDefinitions:
      parameters:
        run:
          parameterType: STRING
    outputDefinitions:
      artifacts:
        row_counts:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
  comp-publish:
    executorLabel: exec-publish
    inputDefinitions:
      parameters:
        run:
          parameterType: STRING
    outputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      parameters:
        run:
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-check:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - check
        - --disable_artifact_previews
        command:
        - sh
        - -c
        - for key in hf/HF_TOKEN hf/HTTPS_PROXY s3/AWS_ACCESS_KEY_ID s3/AWS_SECRET_ACCESS_KEY
          s3/AWS_SESSION_TOKEN s3/AWS_ENDPOINT_URL s3/AWS_REGION mlflow/MLFLOW_TRACKING_TOKEN
          mlflow/MLFLOW_TRACKING_PASSWORD mlflow/MLFLOW_TRACKING_USERNAME publish/OCI_PASSWORD
          publish/MODEL_REGISTRY_TOKEN publish/OCI_USERNAME; do file=/etc/kfp-finetune/secrets/$key;
          [ -f $file ] && export "${key#*/}=$(cat $file)"; done; file=/etc/kfp-finetune/ca/ca-bundle.crt;
          [ -f $file ] && export SSL_CERT_FILE=$file REQUESTS_CA_BUNDLE=$file AWS_CA_BUNDLE=$file;
          exec "$@"
        - sh
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.stages import check

          '
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-deliver:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - deliver
        - --disable_artifact_previews
        command:
        - sh
        - -c
        - for key in hf/HF_TOKEN hf/HTTPS_PROXY s3/AWS_ACCESS_KEY_ID s3/AWS_SECRET_ACCESS_KEY
          s3/AWS_SESSION_TOKEN s3/AWS_ENDPOINT_URL s3/AWS_REGION mlflow/MLFLOW_TRACKING_TOKEN
          mlflow/MLFLOW_TRACKING_PASSWORD mlflow/MLFLOW_TRACKING_USERNAME publish/OCI_PASSWORD
          publish/MODEL_REGISTRY_TOKEN publish/OCI_USERNAME; do file=/etc/kfp-finetune/secrets/$key;
          [ -f $file ] && export "${key#*/}=$(cat $file)"; done; file=/etc/kfp-finetune/ca/ca-bundle.crt;
          [ -f $file ] && export SSL_CERT_FILE=$file REQUESTS_CA_BUNDLE=$file AWS_CA_BUNDLE=$file;
          exec "$@"
        - sh
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.stages import deliver

          '
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-download:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - download
        - --disable_artifact_previews
        command:
        - sh
        - -c
        - for key in hf/HF_TOKEN hf/HTTPS_PROXY s3/AWS_ACCESS_KEY_ID s3/AWS_SECRET_ACCESS_KEY
          s3/AWS_SESSION_TOKEN s3/AWS_ENDPOINT_URL s3/AWS_REGION mlflow/MLFLOW_TRACKING_TOKEN
          mlflow/MLFLOW_TRACKING_PASSWORD mlflow/MLFLOW_TRACKING_USERNAME publish/OCI_PASSWORD
          publish/MODEL_REGISTRY_TOKEN publish/OCI_USERNAME; do file=/etc/kfp-finetune/secrets/$key;
          [ -f $file ] && export "${key#*/}=$(cat $file)"; done; file=/etc/kfp-finetune/ca/ca-bundle.crt;
          [ -f $file ] && export SSL_CERT_FILE=$file REQUESTS_CA_BUNDLE=$file AWS_CA_BUNDLE=$file;
          exec "$@"
        - sh
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.stages import download

          '
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        - --disable_artifact_previews
        command:
        - sh
        - -c
        - for key in hf/HF_TOKEN hf/HTTPS_PROXY s3/AWS_ACCESS_KEY_ID s3/AWS_SECRET_ACCESS_KEY
          s3/AWS_SESSION_TOKEN s3/AWS_ENDPOINT_URL s3/AWS_REGION mlflow/MLFLOW_TRACKING_TOKEN
          mlflow/MLFLOW_TRACKING_PASSWORD mlflow/MLFLOW_TRACKING_USERNAME publish/OCI_PASSWORD
          publish/MODEL_REGISTRY_TOKEN publish/OCI_USERNAME; do file=/etc/kfp-finetune/secrets/$key;
          [ -f $file ] && export "${key#*/}=$(cat $file)"; done; file=/etc/kfp-finetune/ca/ca-bundle.crt;
          [ -f $file ] && export SSL_CERT_FILE=$file REQUESTS_CA_BUNDLE=$file AWS_CA_BUNDLE=$file;
          exec "$@"
        - sh
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.stages import evaluate

          '
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-prepare:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - prepare
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.stages import prepare

          '
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-publish:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - publish
        - --disable_artifact_previews
        command:
        - sh
        - -c
        - for key in hf/HF_TOKEN hf/HTTPS_PROXY s3/AWS_ACCESS_KEY_ID s3/AWS_SECRET_ACCESS_KEY
          s3/AWS_SESSION_TOKEN s3/AWS_ENDPOINT_URL s3/AWS_REGION mlflow/MLFLOW_TRACKING_TOKEN
          mlflow/MLFLOW_TRACKING_PASSWORD mlflow/MLFLOW_TRACKING_USERNAME publish/OCI_PASSWORD
          publish/MODEL_REGISTRY_TOKEN publish/OCI_USERNAME; do file=/etc/kfp-finetune/secrets/$key;
          [ -f $file ] && export "${key#*/}=$(cat $file)"; done; file=/etc/kfp-finetune/ca/ca-bundle.crt;
          [ -f $file ] && export SSL_CERT_FILE=$file REQUESTS_CA_BUNDLE=$file AWS_CA_BUNDLE=$file;
          exec "$@"
        - sh
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.stages import publish

          '
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        - --disable_artifact_previews
        command:
        - sh
        - -c
        - for key in hf/HF_TOKEN hf/HTTPS_PROXY s3/AWS_ACCESS_KEY_ID s3/AWS_SECRET_ACCESS_KEY
          s3/AWS_SESSION_TOKEN s3/AWS_ENDPOINT_URL s3/AWS_REGION mlflow/MLFLOW_TRACKING_TOKEN
          mlflow/MLFLOW_TRACKING_PASSWORD mlflow/MLFLOW_TRACKING_USERNAME publish/OCI_PASSWORD
          publish/MODEL_REGISTRY_TOKEN publish/OCI_USERNAME; do file=/etc/kfp-finetune/secrets/$key;
          [ -f $file ] && export "${key#*/}=$(cat $file)"; done; file=/etc/kfp-finetune/ca/ca-bundle.crt;
          [ -f $file ] && export SSL_CERT_FILE=$file REQUESTS_CA_BUNDLE=$file AWS_CA_BUNDLE=$file;
          exec "$@"
        - sh
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.stages import train

          '
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
pipelineInfo:
  description: Fine-tune a language model as a part of your own pipeline. A rejection
    is a status.
  name: finetune-steps
root:
  dag:
    outputs:
      artifacts:
        model_artifact:
          artifactSelectors:
          - outputArtifactKey: model
            producerSubtask: publish
      parameters:
        model:
          valueFromParameter:
            outputParameterKey: model
            producerSubtask: deliver
        report:
          valueFromParameter:
            outputParameterKey: report
            producerSubtask: deliver
        status:
          valueFromParameter:
            outputParameterKey: status
            producerSubtask: deliver
    tasks:
      check:
        cachingOptions: {}
        componentRef:
          name: comp-check
        inputs:
          parameters:
            dataset:
              componentInputParameter: dataset
            defaults:
              runtimeValue:
                constant: '{}'
            epochs:
              componentInputParameter: epochs
            gpus_per_node:
              componentInputParameter: gpus_per_node
            image:
              componentInputParameter: image
            kind:
              runtimeValue:
                constant: finetune_steps
            learning_rate:
              componentInputParameter: learning_rate
            method:
              componentInputParameter: method
            model:
              componentInputParameter: model
            name:
              componentInputParameter: name
            num_nodes:
              componentInputParameter: num_nodes
            output:
              componentInputParameter: output
            prompt_column:
              componentInputParameter: prompt_column
            response_column:
              componentInputParameter: response_column
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
            settings:
              componentInputParameter: settings
        taskInfo:
          name: Check settings
      deliver:
        cachingOptions: {}
        componentRef:
          name: comp-deliver
        dependentTasks:
        - publish
        inputs:
          parameters:
            fail_if_rejected:
              runtimeValue:
                constant: false
            run:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: publish
        taskInfo:
          name: Deliver
      download:
        cachingOptions: {}
        componentRef:
          name: comp-download
        dependentTasks:
        - check
        inputs:
          parameters:
            run:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: check
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: Download
      evaluate:
        cachingOptions: {}
        componentRef:
          name: comp-evaluate
        dependentTasks:
        - train
        inputs:
          parameters:
            run:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: train
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: Evaluate and gate
      prepare:
        cachingOptions: {}
        componentRef:
          name: comp-prepare
        dependentTasks:
        - download
        inputs:
          parameters:
            run:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: download
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: Prepare data
      publish:
        cachingOptions: {}
        componentRef:
          name: comp-publish
        dependentTasks:
        - evaluate
        inputs:
          parameters:
            run:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: evaluate
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: Publish
      train:
        cachingOptions: {}
        componentRef:
          name: comp-train
        dependentTasks:
        - prepare
        inputs:
          parameters:
            run:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: prepare
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: Train
  inputDefinitions:
    parameters:
      dataset:
        description: 'The rows to learn from, as CSV, JSON, Parquet, xlsx or text:
          s3://bucket/key, hf://org/name[@revision], pvc://claim/path, a file, a folder
          or a glob.'
        parameterType: STRING
      epochs:
        defaultValue: 3.0
        description: Passes over the training rows.
        isOptional: true
        parameterType: NUMBER_INTEGER
      gpus_per_node:
        defaultValue: auto
        description: 'GPUs for each pod. auto: none on a cluster; elsewhere, those
          that are found.'
        isOptional: true
        parameterType: STRING
      image:
        defaultValue: ''
        description: 'The job''s image. Empty: that of the step itself.'
        isOptional: true
        parameterType: STRING
      learning_rate:
        defaultValue: auto
        description: 'Peak learning rate. auto: 2e-4 for an adapter and 2e-5 for full,
          or less where the objective needs that.'
        isOptional: true
        parameterType: STRING
      method:
        defaultValue: lora
        description: 'Train a small LoRA or DoRA adapter, the same over 4-bit weights
          (q), or every weight. One of: lora, qlora, dora, qdora, full.'
        isOptional: true
        parameterType: STRING
      model:
        description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
          pvc://claim/path, published:NAME[@vN] or a folder.'
        parameterType: STRING
      name:
        defaultValue: ''
        description: 'The name that the model is published under, and whose current
          version it is compared with. Empty: one made of the model, the dataset,
          and any subset, split, sheet and columns that are named.'
        isOptional: true
        parameterType: STRING
      num_nodes:
        defaultValue: 1.0
        description: Pods that train together.
        isOptional: true
        parameterType: NUMBER_INTEGER
      output:
        defaultValue: ''
        description: 'The folder, pvc://claim/path or s3://bucket/prefix that receives
          the model and the report. Empty: a folder in the store, called as the run''s
          name is.'
        isOptional: true
        parameterType: STRING
      prompt_column:
        defaultValue: ''
        description: 'The column with the user''s message. Empty: recognise the usual
          names.'
        isOptional: true
        parameterType: STRING
      response_column:
        defaultValue: ''
        description: The column with the answer to learn, or the chosen one. Goes
          with prompt_column.
        isOptional: true
        parameterType: STRING
      settings:
        defaultValue: {}
        description: 'Any other setting, by its name: {"lora_rank": 32, "max_steps":
          300}.'
        isOptional: true
        parameterType: STRUCT
  outputDefinitions:
    artifacts:
      model_artifact:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
    parameters:
      model:
        parameterType: STRING
      report:
        parameterType: STRING
      status:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-check:
          pvcMount:
          - constant: kfp-finetune
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              runtimeValue:
                constant: kfp-finetune
          secretAsVolume:
          - mountPath: /etc/kfp-finetune/secrets/hf
            optional: true
            secretName: kfp-finetune-hf
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-hf
          - mountPath: /etc/kfp-finetune/secrets/s3
            optional: true
            secretName: kfp-finetune-s3
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-s3
          - mountPath: /etc/kfp-finetune/secrets/publish
            optional: true
            secretName: kfp-finetune-publish
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-publish
        exec-deliver:
          pvcMount:
          - constant: kfp-finetune
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              runtimeValue:
                constant: kfp-finetune
          secretAsVolume:
          - mountPath: /etc/kfp-finetune/secrets/hf
            optional: true
            secretName: kfp-finetune-hf
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-hf
          - mountPath: /etc/kfp-finetune/secrets/s3
            optional: true
            secretName: kfp-finetune-s3
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-s3
        exec-download:
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          pvcMount:
          - constant: kfp-finetune
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              runtimeValue:
                constant: kfp-finetune
          secretAsVolume:
          - mountPath: /etc/kfp-finetune/secrets/hf
            optional: true
            secretName: kfp-finetune-hf
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-hf
          - mountPath: /etc/kfp-finetune/secrets/s3
            optional: true
            secretName: kfp-finetune-s3
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-s3
        exec-evaluate:
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          pvcMount:
          - constant: kfp-finetune
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              runtimeValue:
                constant: kfp-finetune
          secretAsVolume:
          - mountPath: /etc/kfp-finetune/secrets/hf
            optional: true
            secretName: kfp-finetune-hf
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-hf
          - mountPath: /etc/kfp-finetune/secrets/s3
            optional: true
            secretName: kfp-finetune-s3
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-s3
        exec-prepare:
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          pvcMount:
          - constant: kfp-finetune
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              runtimeValue:
                constant: kfp-finetune
        exec-publish:
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          pvcMount:
          - constant: kfp-finetune
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              runtimeValue:
                constant: kfp-finetune
          secretAsVolume:
          - mountPath: /etc/kfp-finetune/secrets/hf
            optional: true
            secretName: kfp-finetune-hf
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-hf
          - mountPath: /etc/kfp-finetune/secrets/s3
            optional: true
            secretName: kfp-finetune-s3
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-s3
          - mountPath: /etc/kfp-finetune/secrets/publish
            optional: true
            secretName: kfp-finetune-publish
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-publish
        exec-train:
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          pvcMount:
          - constant: kfp-finetune
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              runtimeValue:
                constant: kfp-finetune
          secretAsVolume:
          - mountPath: /etc/kfp-finetune/secrets/hf
            optional: true
            secretName: kfp-finetune-hf
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-hf
          - mountPath: /etc/kfp-finetune/secrets/s3
            optional: true
            secretName: kfp-finetune-s3
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-s3
          - mountPath: /etc/kfp-finetune/secrets/mlflow
            optional: true
            secretName: kfp-finetune-mlflow
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-mlflow
